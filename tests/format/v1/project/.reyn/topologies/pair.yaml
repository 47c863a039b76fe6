name: pair
kind: team
members: [lead, kid]
leader: lead
