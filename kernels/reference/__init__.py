"""Plain torch versions of every op. They define the results, and run anywhere."""
