"""Carries winners to other machines and to serving engines, and reads other tuners' files."""
