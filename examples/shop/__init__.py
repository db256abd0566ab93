"""A shop whose orders fan out to three apps. `python -m examples.shop.demo` runs it on local AWS."""
