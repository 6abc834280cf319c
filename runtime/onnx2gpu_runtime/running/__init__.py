"""Making a plan ready for a device, recording its commands and running them."""
