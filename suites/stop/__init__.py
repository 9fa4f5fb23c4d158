"""Does generation stop where a reply ends?"""
