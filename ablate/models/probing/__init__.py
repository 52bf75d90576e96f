"""What can be known of other people's networks only by running them."""
