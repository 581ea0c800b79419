"""How long a fit takes, and what to do when that is too long."""
