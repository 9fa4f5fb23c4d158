"""Hand the folder to what will really read it, without the weights."""
