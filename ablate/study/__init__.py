"""Study files: validated, frozen values and the space. No torch."""
