"""What the compiler is told, and what it tells: scheduling hints and mesh types."""
