"""Lightning callbacks, which say when each method acts."""
