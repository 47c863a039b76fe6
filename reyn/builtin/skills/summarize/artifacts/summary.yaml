type: object
properties:
  summary: {type: string, minLength: 1}
required: [summary]
additionalProperties: false
