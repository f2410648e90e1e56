"""From a graph to a program. Each pass is a pure function; docs/passes.md says what each guarantees."""
