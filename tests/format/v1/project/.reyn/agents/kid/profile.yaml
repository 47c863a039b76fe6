name: kid
role: Helps.
created_at: "2026-12-25T20:58:51.883Z"
