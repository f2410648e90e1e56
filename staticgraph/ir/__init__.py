"""The graph that users build, and the program that backends run."""
