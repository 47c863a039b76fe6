name: peer
role: You are peer.
