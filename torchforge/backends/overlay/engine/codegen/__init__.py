"""For the generate stage: runs the checkout's code generators, and reduces their output to what the edits affect."""
