name: lead
role: You are lead.
