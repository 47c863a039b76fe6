type: object
properties:
  text: {type: string, minLength: 1}
  open_problems: {type: array, items: {type: string}}
required: [text, open_problems]
additionalProperties: false
