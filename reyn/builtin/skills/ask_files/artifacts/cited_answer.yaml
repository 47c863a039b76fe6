type: object
properties:
  answer: {type: string, minLength: 1}
  citations:
    type: array
    maxItems: 20
    items:
      type: object
      properties:
        path: {type: string}
        line: {type: integer, minimum: 1}
        quote: {type: string}
      required: [path, line, quote]
      additionalProperties: false
required: [answer, citations]
additionalProperties: false
