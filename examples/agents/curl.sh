#!/bin/sh
# Start `forkpoint serve` first.
curl -sN "${FORKPOINT_URL:-http://127.0.0.1:8400/v1}/chat/completions" -d '{
  "messages": [{"role": "user", "content": "Describe rain."}],
  "strategy": "entropy",
  "max_tokens": 32,
  "stream": true
}'
