name: talk_only
description: Answers from what it knows.
tool_allow: []
