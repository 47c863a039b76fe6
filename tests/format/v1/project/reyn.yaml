agent:
  id: reyn/tests/format
cost:
  daily_tokens:
    hard_limit: 1000000
model: scripted/model
