type: object
properties:
  brief: {type: string}
  draft: {type: string, minLength: 1}
  revisions: {type: integer, minimum: 0}
required: [brief, draft, revisions]
additionalProperties: false
