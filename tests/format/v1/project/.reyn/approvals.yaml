approvals:
  - {subject: "agent:lead", permission: file.write, scope: out.txt}
