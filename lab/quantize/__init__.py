"""`lab quantize`: int4 that is rounded with an eye on real inputs. Start reading at rounding.py."""
