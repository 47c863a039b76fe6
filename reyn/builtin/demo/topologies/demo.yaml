name: demo
kind: team
leader: lead
members: [lead, historian, nutritionist]
