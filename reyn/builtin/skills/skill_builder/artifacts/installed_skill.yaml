type: object
properties:
  name: {type: string}
  path: {type: string}
required: [name, path]
additionalProperties: false
