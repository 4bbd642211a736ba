"""Operations that are saved, and run after their request has been answered."""
