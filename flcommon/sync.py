"""What the server and a site say to each other in an exchange inside one call of the app."""

#: The record that marks a task or a reply as part of such an exchange.
SYNC = "hybridflow.sync"
