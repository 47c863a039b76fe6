type: object
properties:
  name: {type: string, pattern: "^[a-z0-9][a-z0-9_-]{0,63}$"}
  files: {type: array, items: {type: string}, minItems: 1}
required: [name, files]
additionalProperties: false
