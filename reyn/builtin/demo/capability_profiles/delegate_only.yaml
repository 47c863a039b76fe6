name: delegate_only
description: May ask its peers, and nothing else.
tool_allow: [delegate_to_agent]
