"""Finding out what is behind an endpoint. Every finding ends in a frozen `ServerProfile`.

detect     which server this is, and which of its models is meant
probe      a few tiny requests that show what the server really does
profile    the frozen result: a route, a dialect and the capabilities that follow from them
server     holds the profile that calls share, and replaces it whole when more is known
refusals   what one call learns from a refused request
watch      notices when the server has another model
"""
