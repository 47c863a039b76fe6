type: object
properties:
  topic: {type: string, minLength: 1}
required: [topic]
additionalProperties: false
