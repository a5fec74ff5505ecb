"""Many runs from one file: `fedx compare`."""
