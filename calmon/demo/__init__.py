"""A simulated classifier, and the story that `calmon demo` tells with it."""
