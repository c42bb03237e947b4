"""A summand: the part of a reply that stays at its site until the server asks for a sum."""

#: The name of a reply's array record, and of the one array in it. That is flat and of an unsigned
#: integer type, and is added modulo the type's range.
SUMMAND = "hybridflow.summand"
