type: object
properties:
  brief: {type: string}
  text: {type: string, minLength: 1}
  revisions: {type: integer, minimum: 0}
required: [brief, text, revisions]
additionalProperties: false
