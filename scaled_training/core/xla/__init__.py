"""What the compiler is told, and what it tells: scheduling hints, mesh types and the chip."""
