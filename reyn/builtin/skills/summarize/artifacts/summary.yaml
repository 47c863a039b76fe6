type: object
properties:
  summary: {type: string, minLength: 1, maxLength: 800}
required: [summary]
additionalProperties: false
