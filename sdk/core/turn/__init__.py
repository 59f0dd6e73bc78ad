"""The parts of a reply, in order: an opening, thinking and prose, and then tool calls or typed output.

Rules steer thinking and prose. Whether to call a tool is the model's own decision, so a reply beside tools
begins with an *opening* that the backend writes unsteered. If the opening is a call, the call goes on.
Otherwise the opening is taken back and written again as prose, under the rules. That *second try* may not
open with a call, or the chance of a call would count twice. If the prose later comes to the marker of a call,
it is *handed over* to the backend. The rules whose `where` names calls or typed output watch the backend
write those, and take over at their first objection.

turn          `Turn.write` drives `decoding/` through the parts; start here
parts         what a reply may hold, and the place in it from which a fork goes on
handover      where in the text a call or typed output begins
unsteered     writes the tokens that the backend draws by itself, and parses calls
steered_part  the rules at work in a call or typed output, with the core's own in part_rules
in_strings    runs a rule inside each string of such a part; quotes says which lines it leaves alone
reminders     asks for a part or a turn again, where no token of it can be redrawn
marker_odds   keeps the rules from changing the chance of a call, or of thinking
openers       finds the markers that open a call
"""
