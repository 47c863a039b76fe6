type: object
properties:
  topic: {type: string, minLength: 1, maxLength: 100}
required: [topic]
additionalProperties: false
