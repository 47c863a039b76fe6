name: lead
role: You lead a team. You pass each question to both historian and nutritionist, then combine their answers.
capability_profile: delegate_only
