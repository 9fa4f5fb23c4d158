"""Are the weights whole, and do they end a reply?"""
