"""Names each request's conversation. Envoy sends equal names to one replica, which then has the earlier turns cached.

If the client names its conversation, that name is used. Otherwise the prompt is cut into pieces (prompt.py). The prompt
up to the end of a piece is a *start*, and each start has a hash (starts.py). A worker remembers the starts that each
tenant has sent, and the name that each got (names.py). The rule is:

    A request takes the name of the longest start that its tenant has sent before.

A request that leaves that start in a new direction is a *branch*. Once a start has twelve, every replica can afford to
cache it, so each later branch gets a name of its own. Here a tenant's chats share the system prompt S:

    request                 longest known start     name
    S, a1                   none                    S        a new name, from its first start
    S, b1                   S                       S        an early branch takes it too
    S, a1, reply, a2        S, a1                   S        a follow-up keeps its name
    ...more chats...
    S, z1                   S                       S, z1    a late branch gets its own
    S, z1, reply, z2        S, z1                   S, z1    and keeps it
    S, b1, reply, b2        S, b1                   S        as does the early one

Every hash begins with a seed that isolation/rules.py derives from the salt, so one scope's text can't affect another's
name. A wrong name costs cache hits and nothing else.
"""
