type: object
properties:
  brief: {type: string}
  draft: {type: string, minLength: 1}
  revisions: {type: integer, minimum: 0}
  problems: {type: array, items: {type: string}, minItems: 1}
required: [brief, draft, revisions, problems]
additionalProperties: false
