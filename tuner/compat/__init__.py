"""All use of private parts of torch and Triton. A version that is not known gets public ones."""
