"""What users are told about plans and programs."""
