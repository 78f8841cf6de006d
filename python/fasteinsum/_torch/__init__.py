"""Everything that depends on how torch works inside."""
