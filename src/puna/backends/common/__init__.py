"""Code that several back ends share. It imports none of them."""
