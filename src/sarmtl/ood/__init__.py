"""Out-of-distribution detection, and the image statistics that it uses."""
