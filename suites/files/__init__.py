"""Do the files load, and do they agree with each other?"""
