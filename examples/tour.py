"""A ban, a choice and a constraint. With no config they run on a small local model."""

import forkpoint as fp

with fp.connect_blocking() as llm:
    prompt = "Describe autumn in one sentence."
    ban = {"name": "ban", "phrases": ["season", "characterized by"]}
    for strategy in (["greedy"], ["greedy", ban]):
        result = llm.generate(prompt, strategy=strategy, max_tokens=16)
        print(result.text, f"({result.fidelity})")

    review = llm.choose("Is 'I loved it' positive or negative? Answer in one word.", ["positive", "negative"])
    print(review.choice, f"{review.probabilities[review.choice]:.2f}")

    year = {"name": "constrain", "regex": r"\d{4}"}
    print(llm.generate("In which year did World War II end?", strategy=["greedy", year]).text)
