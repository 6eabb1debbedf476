"""fastinf and its peers behind one interface. A peer's module imports its package."""
