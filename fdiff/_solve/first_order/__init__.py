"""Methods that need no linear solve. They only come near an answer."""
