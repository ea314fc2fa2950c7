"""Data that one rank holds, sent to the others in parts."""
